/* The devices that the stand-in's runtime and its management library both describe. */

#include <stdlib.h>

/* Every record of a run on the stand-in has this name. */
#define DEVICE_NAME "CUDA stand-in (not a GPU)"
#define DEVICE_BYTES (8UL << 30)
#define MOST_DEVICES 8

/* There are as many devices as CUDA_VISIBLE_DEVICES lists. */
static int visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list || !*list) return 0;
    int count = 1;
    for (; *list; list++) count += *list == ',';
    return count < MOST_DEVICES ? count : MOST_DEVICES;
}
