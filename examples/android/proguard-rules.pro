# ONNX Runtime's native code finds its Java classes by name, so a minified build must keep them.
-keep class ai.onnxruntime.** { *; }
