"""Single requests, through the client that gives ``storage_options`` their meaning for each kind of address."""
