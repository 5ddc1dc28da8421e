/* A stand-in for libnvidia-ml.so.1. STUB_GPUS holds the cards' names, separated by commas.
   A test host has them in /run/stub-gpus instead. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_FOUND = 6, MIG = 1000 };

static const char *names_in_file(void) {
    static char names[256];
    FILE *file = fopen("/run/stub-gpus", "r");
    if (file) names[fread(names, 1, sizeof names - 1, file)] = 0, fclose(file);
    return names;
}

static const char *name_of(long index) {
    const char *name = getenv("STUB_GPUS") ?: names_in_file();
    for (; name && index > 0; index--)
        if ((name = strchr(name, ','))) name++;
    return name && *name ? name : NULL;
}

/* A handle is the card's index plus one. The only MIG instance lives on card 1. */
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "stub error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { for (*count = 0; name_of(*count); ++*count); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) {
    *card = MIG;
    return strcmp(uuid, "MIG-slice") ? NOT_FOUND : OK;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long slice, long *card) { *card = 2; return OK; }
int nvmlDeviceGetName(long card, char *out, unsigned size) {
    const char *name = name_of(card - 1);
    snprintf(out, size, "%.*s", (int)strcspn(name, ","), name);
    return OK;
}
int nvmlDeviceGetUUID(long card, char *out, unsigned size) {
    snprintf(out, size, "GPU-%ldabc-0000", card - 1);
    return OK;
}
int nvmlDeviceGetMemoryInfo(long card, unsigned long long *total_free_used) {
    total_free_used[0] = card == MIG ? 10000000000 : 23000000000;
    total_free_used[1] = total_free_used[0] - 1000000000;
    total_free_used[2] = 1000000000;
    return OK;
}
int nvmlDeviceGetUtilizationRates(long card, unsigned *gpu_and_memory) {
    gpu_and_memory[0] = gpu_and_memory[1] = 10 * card;
    return OK;
}
