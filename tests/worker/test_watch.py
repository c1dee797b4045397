"""The watch shares a process with the script, and does it no harm."""

import os
import signal


def test_the_watch_never_looks_at_frames_or_takes_a_signal_while_the_script_gets_on(work):
    script = work.script("""
        looks = []
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        sys.addaudithook(lambda event, _: event.startswith("sys._current_") and looks.append(event))
        signal.alarm(2)
        for _ in range(70):
            time.sleep(0.05)
        note("seen", [looks, signal.sigwait([signal.SIGALRM])])
    """)
    work.run(1, script).ends(0)
    assert work.notes("seen") == {0: [[], signal.SIGALRM]}


def test_looking_at_threads_that_make_cyclic_garbage_does_not_deadlock_them(work):
    script = work.script("""
        import gc, threading
        from forgelaunch.worker import frames
        class Client:
            def __init__(self): self.me, self.state = self, threading.local()
        def load():
            while True: Client(); time.sleep(0.001)
        for _ in range(32): threading.Thread(target=load, daemon=True).start()
        gc.set_threshold(10)
        for _ in range(500): frames.all_stacks(0), frames.position(0, 0, 1), time.sleep(0.001)
        note("collector", [gc.isenabled(), gc.get_threshold()[0]])
    """)
    work.run(1, script).ends(0)
    assert work.notes("collector") == {0: [True, 10]}


def test_a_source_file_that_cannot_be_read_costs_only_its_lines(work):
    os.mkfifo(work.path / "stalled.py")
    script = work.script("""
        def waits():
            await_file("go")
        waits.__code__ = waits.__code__.replace(co_filename=os.path.abspath("stalled.py"))
        note("up")
        waits()
    """)
    launch = work.run(1, script)
    work.await_notes(launch, "up", 1)
    assert 'stalled.py", line' in work.forgelaunch("status", "--stacks").ends(0).out
    work.write("go", "")
    launch.ends(0)
