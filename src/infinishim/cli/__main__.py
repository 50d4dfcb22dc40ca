from infinishim.cli.main import main

main()
