# Runs the compiler that it is given. Most kernels of the tests run for less time than optimizing them would take.
case "$*" in
    *kernel.cu.cpp*) exec "$@" -Og ;;
    *) exec "$@" ;;
esac
