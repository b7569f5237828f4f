from gpuclaim.cli import main

main(prog_name="gpuclaim")
