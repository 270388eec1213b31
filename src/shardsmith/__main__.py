from shardsmith.cli.main import main

main()
