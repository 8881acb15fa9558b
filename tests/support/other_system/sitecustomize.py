"""Takes from a Linux process what macOS or Windows lacks, as STAGEMESH_TEST_SYSTEM says.

It is imported at start-up by every Python that has this folder on its PYTHONPATH.
"""

import asyncio
import ctypes
import errno
import fcntl
import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import warnings

SYSTEM = os.environ["STAGEMESH_TEST_SYSTEM"]
FOLDERS = ("/proc/", "/sys/", "/dev/shm", *(("/dev/tty",) if SYSTEM == "windows" else ()))
LINUX_ONLY = {
    os: "memfd_ MFD_ sched_ eventfd pidfd_ pipe2 posix_fa O_TMPFILE",
    socket: "SOCK_NONBLOCK SOCK_CLOEXEC SO_PEERCRED TCP_INFO TCP_USER_TIMEOUT TCP_KEEPIDLE",
    fcntl: "F_SETSIG F_GETSIG F_ADD_SEALS F_GET_SEALS F_SEAL_ F_SETPIPE_SZ",
    mmap: "MADV_REMOVE MADV_HUGEPAGE MAP_POPULATE",
    signal: "SIGRT pidfd_ sigwaitinfo sigtimedwait",
    select: "epoll",
}
UNIX_ONLY = {
    os: "killpg fork register_at_fork sysconf getpgrp getpgid setsid getuid geteuid ttyname "
    "posix_spawn POSIX_SPAWN O_NOCTTY O_NONBLOCK O_ASYNC O_CLOEXEC pread pwrite set_blocking "
    "getloadavg nice",
    socket: "AF_UNIX MSG_DONTWAIT",
    signal: "SIGKILL SIGALRM SIGHUP SIGUSR SIGSTOP SIGCONT SIGPIPE SIGQUIT alarm setitimer "
    "pthread_",
}


def remove(table):
    for module, starts in table.items():
        for name in [name for name in vars(module) if name.startswith(tuple(starts.split()))]:
            delattr(module, name)


def refuse(event, args):
    if event in ("open", "os.listdir", "os.scandir") and isinstance(args[0], str | os.PathLike):
        if os.fspath(args[0]).startswith(FOLDERS):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", args[0])
    elif event in ("socket.bind", "socket.connect") and args[1][:1] in (b"\0", "\0"):
        raise FileNotFoundError(errno.ENOENT, "there are no abstract sockets")
    elif event == "ctypes.dlsym" and args[1].startswith(("mall", "prctl")):
        raise AttributeError(args[1])
    elif event == "ctypes.dlopen" and args[0] is None and SYSTEM == "windows":
        raise TypeError("there is no library without a name")


def socketpair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def not_implemented(*_):
    raise NotImplementedError


class Popen(subprocess.Popen):
    def __init__(self, *args, pass_fds=(), preexec_fn=None, process_group=None, **options):
        assert not (pass_fds or preexec_fn or process_group is not None), "not on Windows"
        super().__init__(*args, **options | {"start_new_session": False})

    def kill(self):
        self.send_signal(9)


def select_sockets(reading, writing, failing, *timeout, select=select.select):
    for each in (*reading, *writing, *failing):
        if isinstance(each, int):
            socket.socket(fileno=each).detach()  # Raises unless it is one.
    return select(reading, writing, failing, *timeout)


assert ctypes.pythonapi  # It is made by the call that is refused from here on.
sys.addaudithook(refuse)
remove(LINUX_ONLY)
asyncio.selector_events.selectors.DefaultSelector = asyncio.selector_events.selectors.PollSelector
if SYSTEM == "windows":
    remove(UNIX_ONLY)
    sys.modules.update(dict.fromkeys(("fcntl", "uvloop", "resource", "termios", "tty", "pty")))
    socket.socketpair, subprocess.Popen, select.select = socketpair, Popen, select_sockets
    asyncio.SelectorEventLoop.add_signal_handler = not_implemented
    asyncio.SelectorEventLoop.create_unix_connection = not_implemented
    # With PYTHONWARNDEFAULTENCODING, so that a file opened without an encoding fails.
    warnings.filterwarnings("error", category=EncodingWarning, module="stagemesh")
    warnings.filterwarnings("ignore", category=EncodingWarning, append=True)
