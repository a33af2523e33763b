"""The controller that runs each ModelPool's pods. The list of its members is published with the namespace's router."""
