"""The pass that gives programs other floating dtypes. Only a load with ``dtype=`` imports it."""
