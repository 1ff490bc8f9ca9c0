/* NCCL's ncclDebugLogger_t, which formats a plugin's message and passes it to logger.rs. */
#include <stdarg.h>
#include <stdio.h>

static void (*sink)(int level, const char *message);

void hocket_set_plugin_sink(void (*given)(int, const char *)) {
    sink = given;
}

void hocket_plugin_logger(int level, unsigned long flags, const char *file, int line,
                          const char *format, ...) {
    char message[1024];
    va_list arguments;
    (void)flags, (void)file, (void)line;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    sink(level, message);
}
