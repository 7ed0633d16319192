"""The clients with which the services call each other."""
