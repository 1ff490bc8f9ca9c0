/* The wheel's `hocket` executable. The command itself is in the library that holds the engine. */

int hocket_main(void);

int main(void) { return hocket_main(); }
