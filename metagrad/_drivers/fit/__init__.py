"""`fit`, and the state that it saves."""
