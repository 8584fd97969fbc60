"""A hotel's register, as a plain tool and as an environment."""

import random
import zlib


def lookup(name: str) -> str:
    """Find the room of a guest.

    Args:
        name: The guest's first name.
    """
    return str(100 + zlib.crc32(name.encode()) % 900)


class Reception:
    """Gives the guest a new room in each episode, and scores the episode by where the parcel went."""

    def reset(self, name: str, **row: object) -> str:
        self._rooms = {name: random.randint(100, 999)}
        self._guest, self.delivered_to = name, None
        return f"Bring the parcel to {name}."

    def lookup(self, name: str) -> int:
        """Find the room of a guest.

        Args:
            name: The guest's first name.
        """
        if name not in self._rooms:
            raise ValueError(f"{name} is no guest")
        return self._rooms[name]

    def deliver(self, room: int) -> str:
        """Leave the parcel at a room. There is only one try.

        Args:
            room: The room's number.
        """
        if self.delivered_to is not None:
            raise ValueError("the parcel is gone")
        self.delivered_to = int(room)
        return "Delivered."

    def get_reward(self) -> float:
        return float(self.delivered_to == self._rooms[self._guest])
