from tiny_harness_supervisor.reaper import leave_process_one


def main() -> None:
    leave_process_one()  # Before the slow imports, during which process 1 would miss a SIGTERM.
    from tiny_harness_supervisor import cli

    cli.main()


if __name__ == "__main__":
    main()
