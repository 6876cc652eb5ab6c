"""A container's build folder and the Kubernetes objects that run it."""
