bevatron_layer(objectives USES nn data)
