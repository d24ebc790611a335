"""Process 1 of a container. It has no default signal actions, and every orphan becomes its child.

So it stays behind as a small parent, and the command runs as an ordinary process. Reaping in the command
itself could take the exit status of a program that a tool is about to wait for.
"""

import os
import signal

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_FROM_THE_KERNEL = 0x80  # SI_KERNEL


def leave_process_one() -> None:
    """Returns in a child if this is process 1. Call it before any thread starts."""
    if os.getpid() != 1:
        return
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if command := os.fork():
        while True:
            _handle(signal.sigwaitinfo(awaited), command)
    for name in ("LISTEN_PID", "WATCHDOG_PID"):  # What systemd gave to process 1 is meant for the command.
        if os.environ.get(name) == "1":
            os.environ[name] = str(os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _handle(received: signal.struct_siginfo, command: int) -> None:
    if received.si_signo == signal.SIGCHLD:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)
    # A terminal sends its Ctrl-C to the command too, which would take ours for a second one.
    elif (received.si_signo, received.si_code) != (signal.SIGINT, _FROM_THE_KERNEL):
        os.kill(command, received.si_signo)
