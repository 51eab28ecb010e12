/* A stand-in for NVIDIA's management library. Each device draws 100 W, and is 80% busy. */

#include <time.h>

#include "devices.h"

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(int *count) {
    *count = MOST_DEVICES;
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, const void **device) {
    *device = DEVICE_NAME;
    return 0;
}

int nvmlDeviceGetTotalEnergyConsumption(void *device, unsigned long long *millijoules) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *millijoules = 100 * (now.tv_sec * 1e3 + now.tv_nsec / 1e6);
    return 0;
}

int nvmlDeviceGetUtilizationRates(void *device, unsigned *percentages) {
    percentages[0] = 80;
    return 0;
}
