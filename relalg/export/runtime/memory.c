/* Memory as compiled tasks need it, and the message of the last error. */
#define _DEFAULT_SOURCE
#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static _Thread_local char message[MESSAGE_BYTES];

int fail(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

const char *ra_message(void) { return message; }

int no_memory(void) { return fail(DEVICE_ERROR, "there is no more memory"); }

/* Zeros, with spare bytes on both sides for a vector's loads. It keeps the old ones if it fails. */
int allocate(memory *m, int64_t size) {
    static atomic_uint turn;
    uintptr_t period = size > BUFFER_STAGGERED_ABOVE ? BUFFER_PAGE : BUFFER_ALIGNMENT;
    char *raw = calloc(BUFFER_LEAD + size + period + BUFFER_TRAIL, 1);
    if (!raw) return no_memory();
    /* Large arrays that start at the same place in a page make loads wait for unrelated stores. */
    uintptr_t stagger = (uintptr_t)atomic_fetch_add(&turn, 1) * BUFFER_STAGGER;
    char *data = raw + BUFFER_LEAD + (stagger - (uintptr_t)raw - BUFFER_LEAD) % period;
#ifdef MADV_HUGEPAGE
    if (size >= BUFFER_MAPPED)
        madvise(data + -(uintptr_t)data % BUFFER_PAGE,
                size / BUFFER_PAGE * BUFFER_PAGE - BUFFER_PAGE, MADV_HUGEPAGE);
#endif
    free(m->raw);
    *m = (memory){data, raw, size};
    return OK;
}

/* Have at least so many bytes, of any value. Sizes that wander cost few allocations. */
int make_room(memory *m, int64_t size) {
    bool fits = m->data && size <= m->size && m->size <= 8 * size + BUFFER_MAPPED;
    return fits ? OK : allocate(m, size + size / BUFFER_HEADROOM);
}

/* The same, keeping those that are there. */
int extend(memory *m, int64_t size) {
    if (m->data && size <= m->size) return OK;
    memory larger = {0};
    TRY(allocate(&larger, size + size / 2));
    if (m->size) memcpy(larger.data, m->data, m->size);
    release(m);
    *m = larger;
    return OK;
}

void release(memory *m) {
    free(m->raw);
    *m = (memory){0};
}
