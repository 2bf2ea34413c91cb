"""Vulkan, Metal and DirectX 12, through wgpu."""
