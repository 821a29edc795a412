"""What runs inside an accelerated model, whichever model it is."""
