"""One graph as a module that compiles and exports."""
