"""The CPU backend: it compiles a graph into vector code, and runs that on threads."""
