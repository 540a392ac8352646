"""Region proposals by selective search (Uijlings et al. 2013)."""

from heatbox.proposals.selective_search import Regions, SelectiveSearch

__all__ = ["Regions", "SelectiveSearch"]
