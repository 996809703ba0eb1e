"""The hw target: hosts with real cards, reached over ssh. Nothing in here touches the model."""
