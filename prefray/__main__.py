from prefray.commands import main

main()
