"""What the actors host: plain classes that also work without Ray."""
