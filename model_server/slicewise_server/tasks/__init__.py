"""What a kind of model takes, computes and answers."""
