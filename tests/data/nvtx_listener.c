// A profiler that prints the NVTX ranges of whoever names it in NVTX_INJECTION64_PATH. The layouts are NVTX
// 3's.
#include <stdint.h>
#include <stdio.h>

typedef void (*Function)(void);

struct Callbacks {
  size_t size;
  int (*table_of)(int module, Function*** table, unsigned* size);
};

struct Attributes {
  uint16_t version, size;
  uint32_t category, color_type, color, payload_type, reserved;
  uint64_t payload;
  int32_t message_type;
  const char* message;
};

static int push(const char* name) { return printf("push %s\n", name), fflush(stdout); }
static int pop(void) { return puts("pop"), fflush(stdout); }
static int push_event(const struct Attributes* event) { return push(event->message); }
static int push_in_domain(void* domain, const struct Attributes* event) { return push_event(event); }
static const char* register_string(void* domain, const char* text) { return __builtin_strdup(text); }

int InitializeInjectionNvtx2(const struct Callbacks* (*exported)(uint32_t id)) {
  enum { kCallbacks = 1, kCore = 1, kCore2 = 5 };
  Function **core, **core2;
  unsigned size;
  if (!exported(kCallbacks)->table_of(kCore, &core, &size)) return 0;
  if (!exported(kCallbacks)->table_of(kCore2, &core2, &size)) return 0;
  *core[8] = (Function)push_event;
  *core[9] = (Function)push;
  *core[11] = *core2[5] = (Function)pop;
  *core2[4] = (Function)push_in_domain;
  *core2[10] = (Function)register_string;
  return 1;
}
