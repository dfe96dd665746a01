"""The nn.Module that ``load_module`` returns, and the code that it runs."""
