"""The four steps. Each has a torch-free `options` and a `main`."""
