PYTHON = python
CPU ?= native
CFLAGS ?= -O2 -std=c11 -Wall -Wextra -pedantic

.PHONY: check valgrind clean

check: build/bar
	$(PYTHON) check.py build/bar

# Valgrind knows no AVX-512.
valgrind:
	$(MAKE) clean build/bar CPU=x86-64-v3
	valgrind --quiet --error-exitcode=1 --leak-check=full --errors-for-leak-kinds=all --fair-sched=yes build/bar 3 1

build/libsolid.so: export.py
	$(PYTHON) export.py build $(CPU)

build/bar: bar.c build/libsolid.so
	$(CC) $(CFLAGS) -Ibuild bar.c -Lbuild -lsolid -Wl,-rpath,'$$ORIGIN' -o $@

clean:
	rm -rf build
