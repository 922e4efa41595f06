import asyncio
import threading
from contextlib import contextmanager, suppress

from fedwitness.interceptor.preamble import Dialer
from fedwitness.interceptor.relay import Relay
from fedwitness.ledger_gateway.transport.addresses import listen_on_loopback


@contextmanager
def running_relay(doors, taps=()):
    """Gives a dialer, and a list that receives the relay's error if it has one."""
    listener, errors, started = listen_on_loopback(), [], threading.Event()
    dialer = Dialer(listener.getsockname())
    handles = []

    async def serve():
        handles.extend([asyncio.get_running_loop(), asyncio.current_task()])
        started.set()
        try:
            await Relay(listener, doors, taps).serve()
        except asyncio.CancelledError:
            pass
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    started.wait()
    try:
        yield dialer, errors
    finally:
        with suppress(RuntimeError):  # The loop has ended already if the relay failed.
            handles[0].call_soon_threadsafe(handles[1].cancel)
        thread.join()
