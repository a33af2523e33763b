"""What both the operator and the model server need."""
