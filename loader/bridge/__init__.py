"""Records to and from torch objects: the only place for private torch API and version differences."""
