/* A libcuda.so.1 with no devices, which remembers cuInit. A fork inherits that, as it does with the real one. */
#include <string.h>

int initialized;

int cuInit(unsigned flags) { initialized = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuDeviceGetCount(int *count) { *count = 0; return initialized ? 0 : 3; }
static int unsupported(void) { return 801; }

int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
    *found = !strcmp(name, "cuInit") ? (void *)cuInit
        : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion
        : !strcmp(name, "cuDeviceGetCount") ? (void *)cuDeviceGetCount
        : !strcmp(name, "cuGetProcAddress") ? (void *)cuGetProcAddress_v2
        : (void *)unsupported;
    if (status) *status = 0;
    return 0;
}
