from tunesemble.cli import main

main()
