"""All that depends on the system or the interpreter. The rest of the package asks here."""
