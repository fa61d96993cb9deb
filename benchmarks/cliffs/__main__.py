from benchmarks import environment

if __name__ == "__main__":
    environment.enter()

    from benchmarks.cliffs.cli import main

    main()
