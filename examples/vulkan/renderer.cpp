// Stands in for a program that uses Vulkan: buffers, semaphores, and a queue that copies.
// renderer.py builds and wraps it. Each call returns a VkResult.
#include <string.h>
#include <vulkan/vulkan.h>

#define TRY(call) \
  if (const VkResult result = call) return result
#define EXTENSION(name) reinterpret_cast<PFN_##name>(vkGetDeviceProcAddr(r->device, #name))

using u32 = uint32_t;
using u64 = uint64_t;

constexpr auto kOpaque = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
constexpr auto kHostPointer = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
constexpr auto kOpaqueSemaphore = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT;

struct Renderer {
  VkInstance instance;
  VkPhysicalDevice physical;
  VkDevice device;
  VkQueue queue;
  VkCommandPool pool;
  u64 host_alignment;
  unsigned char uuid[VK_UUID_SIZE];
};

struct Buffer {
  VkBuffer buffer;
  VkDeviceMemory memory;
  u64 size, allocation_size;
  void* mapped;
  bool external;
};

// The device with that UUID or, given none, one that runs on the CPU.
static bool choose(Renderer* r, const char* uuid) {
  VkPhysicalDevice all[32];
  u32 count = 32;
  if (vkEnumeratePhysicalDevices(r->instance, &count, all) < 0) return false;
  for (u32 i = 0; i < count; ++i) {
    VkPhysicalDeviceExternalMemoryHostPropertiesEXT host{
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
    VkPhysicalDeviceIDProperties id{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES, &host};
    VkPhysicalDeviceProperties2 about{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &id};
    vkGetPhysicalDeviceProperties2(all[i], &about);
    const bool on_cpu = about.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    if (uuid ? memcmp(uuid, id.deviceUUID, VK_UUID_SIZE) != 0 : !on_cpu) continue;
    r->physical = all[i];
    r->host_alignment = host.minImportedHostPointerAlignment;
    memcpy(r->uuid, id.deviceUUID, VK_UUID_SIZE);
    return true;
  }
  return false;
}

static VkResult create_buffer(Renderer* r, Buffer* b, VkExternalMemoryHandleTypeFlags handles,
                              VkMemoryRequirements* needs) {
  const VkExternalMemoryBufferCreateInfo shared{VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, nullptr,
                                                handles};
  VkBufferCreateInfo info{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, &shared};
  info.size = b->size;
  info.usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  TRY(vkCreateBuffer(r->device, &info, nullptr, &b->buffer));
  vkGetBufferMemoryRequirements(r->device, b->buffer, needs);
  b->external = handles;
  if (!b->allocation_size) b->allocation_size = needs->size;
  return VK_SUCCESS;
}

static VkResult bind_memory(Renderer* r, Buffer* b, const void* chain, u32 types, u32 properties,
                            u64 offset) {
  VkPhysicalDeviceMemoryProperties all;
  vkGetPhysicalDeviceMemoryProperties(r->physical, &all);
  for (u32 type = 0; type < all.memoryTypeCount; ++type) {
    if (!(types >> type & 1) || properties & ~all.memoryTypes[type].propertyFlags) continue;
    const VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, chain, b->allocation_size, type};
    TRY(vkAllocateMemory(r->device, &info, nullptr, &b->memory));
    return vkBindBufferMemory(r->device, b->buffer, b->memory, offset);
  }
  return VK_ERROR_FEATURE_NOT_PRESENT;
}

// A buffer that is shared with another API changes hands before and after each use.
static void hand_over(VkCommandBuffer commands, const Buffer* b, u32 from, u32 to) {
  constexpr VkAccessFlags kAny = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT;
  constexpr VkPipelineStageFlags kAll = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  if (!b->external) from = to = VK_QUEUE_FAMILY_IGNORED;
  const VkBufferMemoryBarrier barrier{
      VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER, nullptr, kAny, kAny, from, to, b->buffer, 0, VK_WHOLE_SIZE};
  vkCmdPipelineBarrier(commands, kAll, kAll | VK_PIPELINE_STAGE_HOST_BIT, 0, 0, nullptr, 1, &barrier, 0,
                       nullptr);
}

extern "C" {

VkResult open_device(Renderer* r, const char* uuid) {
  VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
  application.apiVersion = VK_API_VERSION_1_2;
  const VkInstanceCreateInfo instance{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, nullptr, 0, &application};
  TRY(vkCreateInstance(&instance, nullptr, &r->instance));
  if (!choose(r, uuid)) return VK_ERROR_INCOMPATIBLE_DRIVER;

  const char* extensions[] = {"VK_EXT_external_memory_host", "VK_KHR_external_memory_fd",
                              "VK_KHR_external_semaphore_fd"};
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{
      VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, 0, 1, &priority};
  VkPhysicalDeviceVulkan12Features features{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  features.timelineSemaphore = true;
  VkDeviceCreateInfo device{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &features, 0, 1, &queue};
  device.enabledExtensionCount = uuid ? 3 : 1;
  device.ppEnabledExtensionNames = extensions;
  TRY(vkCreateDevice(r->physical, &device, nullptr, &r->device));
  vkGetDeviceQueue(r->device, 0, 0, &r->queue);
  const VkCommandPoolCreateInfo pool{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
  return vkCreateCommandPool(r->device, &pool, nullptr, &r->pool);
}

VkResult finish(Renderer* r) { return vkQueueWaitIdle(r->queue); }

VkResult close_device(Renderer* r) {
  vkDestroyCommandPool(r->device, r->pool, nullptr);
  vkDestroyDevice(r->device, nullptr);
  vkDestroyInstance(r->instance, nullptr);
  return VK_SUCCESS;
}

VkResult mapped_buffer(Renderer* r, Buffer* b) {
  VkMemoryRequirements needs;
  TRY(create_buffer(r, b, 0, &needs));
  constexpr u32 kMappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  TRY(bind_memory(r, b, nullptr, needs.memoryTypeBits, kMappable, 0));
  return vkMapMemory(r->device, b->memory, 0, VK_WHOLE_SIZE, 0, &b->mapped);
}

// For import_memory.
VkResult exportable_buffer(Renderer* r, Buffer* b, bool dedicated) {
  VkMemoryRequirements needs;
  TRY(create_buffer(r, b, kOpaque, &needs));
  const VkMemoryDedicatedAllocateInfo only{VK_STRUCTURE_TYPE_MEMORY_DEDICATED_ALLOCATE_INFO, nullptr,
                                           VK_NULL_HANDLE, b->buffer};
  const VkExportMemoryAllocateInfo chain{VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO,
                                         dedicated ? &only : nullptr, kOpaque};
  return bind_memory(r, b, &chain, needs.memoryTypeBits, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0);
}

VkResult buffer_descriptor(Renderer* r, const Buffer* b, int* fd) {
  const VkMemoryGetFdInfoKHR info{VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR, nullptr, b->memory, kOpaque};
  return EXTENSION(vkGetMemoryFdKHR)(r->device, &info, fd);
}

// From export_memory. Vulkan takes the descriptor if it allocates.
VkResult buffer_from_descriptor(Renderer* r, Buffer* b, int fd, u64 offset) {
  VkMemoryRequirements needs;
  TRY(create_buffer(r, b, kOpaque, &needs));
  const VkImportMemoryFdInfoKHR chain{VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR, nullptr, kOpaque, fd};
  return bind_memory(r, b, &chain, needs.memoryTypeBits, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, offset);
}

// From export_host_memory.
VkResult buffer_from_address(Renderer* r, Buffer* b, void* address, u64 offset) {
  VkMemoryRequirements needs;
  TRY(create_buffer(r, b, kHostPointer, &needs));
  VkMemoryHostPointerPropertiesEXT fits{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  TRY(EXTENSION(vkGetMemoryHostPointerPropertiesEXT)(r->device, kHostPointer, address, &fits));
  const VkImportMemoryHostPointerInfoEXT chain{VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT, nullptr,
                                               kHostPointer, address};
  const u32 types = needs.memoryTypeBits & fits.memoryTypeBits;
  return bind_memory(r, b, &chain, types, VK_MEMORY_PROPERTY_HOST_COHERENT_BIT, offset);
}

VkResult destroy_buffer(Renderer* r, const Buffer* b) {
  vkDestroyBuffer(r->device, b->buffer, nullptr);
  vkFreeMemory(r->device, b->memory, nullptr);
  return VK_SUCCESS;
}

VkResult create_semaphore(Renderer* r, bool timeline, bool exportable, VkSemaphore* semaphore) {
  const VkExportSemaphoreCreateInfo shared{VK_STRUCTURE_TYPE_EXPORT_SEMAPHORE_CREATE_INFO, nullptr,
                                           kOpaqueSemaphore};
  const VkSemaphoreTypeCreateInfo type{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                       exportable ? &shared : nullptr,
                                       timeline ? VK_SEMAPHORE_TYPE_TIMELINE : VK_SEMAPHORE_TYPE_BINARY};
  const VkSemaphoreCreateInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  return vkCreateSemaphore(r->device, &info, nullptr, semaphore);
}

VkResult semaphore_descriptor(Renderer* r, VkSemaphore semaphore, int* fd) {
  const VkSemaphoreGetFdInfoKHR info{VK_STRUCTURE_TYPE_SEMAPHORE_GET_FD_INFO_KHR, nullptr, semaphore,
                                     kOpaqueSemaphore};
  return EXTENSION(vkGetSemaphoreFdKHR)(r->device, &info, fd);
}

VkResult signal_on_host(Renderer* r, VkSemaphore timeline, u64 value) {
  const VkSemaphoreSignalInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO, nullptr, timeline, value};
  return vkSignalSemaphore(r->device, &info);
}

VkResult wait_on_host(Renderer* r, VkSemaphore timeline, u64 value, u64 timeout_ns) {
  const VkSemaphoreWaitInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &timeline, &value};
  return vkWaitSemaphores(r->device, &info, timeout_ns);
}

VkResult destroy_semaphore(Renderer* r, VkSemaphore semaphore) {
  vkDestroySemaphore(r->device, semaphore, nullptr);
  return VK_SUCCESS;
}

// Submits a copy of the whole source. Either semaphore may be null.
VkResult copy(Renderer* r, const Buffer* target, u64 offset, const Buffer* source, VkSemaphore wait,
              u64 wait_value, VkSemaphore signal, u64 signal_value) {
  const VkCommandBufferAllocateInfo one{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, r->pool,
                                        VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  const VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  const VkBufferCopy region{0, offset, source->size};
  VkCommandBuffer commands;
  TRY(vkAllocateCommandBuffers(r->device, &one, &commands));
  TRY(vkBeginCommandBuffer(commands, &begin));
  const Buffer* const both[] = {source, target};
  for (const Buffer* b : both) hand_over(commands, b, VK_QUEUE_FAMILY_EXTERNAL, 0);
  vkCmdCopyBuffer(commands, source->buffer, target->buffer, 1, &region);
  for (const Buffer* b : both) hand_over(commands, b, 0, VK_QUEUE_FAMILY_EXTERNAL);
  TRY(vkEndCommandBuffer(commands));

  const u32 waits = wait != VK_NULL_HANDLE, signals = signal != VK_NULL_HANDLE;
  const VkPipelineStageFlags stage = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  const VkTimelineSemaphoreSubmitInfo values{
      VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, nullptr, waits, &wait_value, signals, &signal_value};
  const VkSubmitInfo submit{
      VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, waits, &wait, &stage, 1, &commands, signals, &signal};
  return vkQueueSubmit(r->queue, 1, &submit, VK_NULL_HANDLE);
}

}  // extern "C"
