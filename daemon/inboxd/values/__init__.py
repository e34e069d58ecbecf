"""Plain values, errors and pure decisions. Nothing here touches a file."""
