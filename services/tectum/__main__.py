from tectum.cli.main import main

main()
