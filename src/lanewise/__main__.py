import atexit
import gc


def run() -> None:
    # Searching the modules for garbage, as they load and again at exit, would be a sixth of a query's time.
    gc.disable()
    from lanewise.cli import main

    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)
    main(prog_name="lanewise")


if __name__ == "__main__":
    run()
