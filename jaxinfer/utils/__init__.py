"""Reading files and wording errors. Nothing here knows about models."""
