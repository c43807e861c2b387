"""Statistics of linear layers' tensors, and interventions in their GEMMs."""
