"""Every use of what a library keeps private, in one module for each library."""
