"""Tickets: masks at one bit a weight, with whatever else is needed to restore a result."""

from .building import from_ticket
from .file import TicketError, read_ticket
from .load import load_ticket, unload_ticket
from .save import save_ticket

__all__ = [
    "TicketError",
    "from_ticket",
    "load_ticket",
    "read_ticket",
    "save_ticket",
    "unload_ticket",
]
