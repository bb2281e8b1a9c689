"""What a batch means (tokens, documents, targets), and which token lives on which rank. Nothing here communicates."""
