from symserve.cli import main

main()
