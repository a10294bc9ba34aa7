"""What every folder needs: errors, typed settings, named plug-ins and keyed randomness."""
