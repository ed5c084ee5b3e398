fastmine_cpu_module(metric metric_bindings.cpp
  distances/api.cpp search/api.cpp hinge/api.cpp softmax/api.cpp)
fastmine_cpu_module(importance importance/bindings.cpp
  importance/classifier.cpp importance/outer_products.cpp importance/scales.cpp)
