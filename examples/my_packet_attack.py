from dataclasses import dataclass

import fedwitness


@dataclass
class FlipByte(fedwitness.Attack):
    """Changes the last byte of every full packet that a victim sends."""

    mask: int = 1

    def process_packet_client_to_server(self, packet):
        if packet["IP"].len == 4000:
            load = packet["Raw"].load
            packet["Raw"].load = load[:-1] + bytes([load[-1] ^ self.mask])
        return packet
