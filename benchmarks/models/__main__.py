from benchmarks import environment

if __name__ == "__main__":
    environment.enter()

    from benchmarks.models.cli import main

    main()
