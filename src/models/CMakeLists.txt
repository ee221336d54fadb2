bevatron_layer(models USES nn data)
